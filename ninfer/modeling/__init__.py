"""What model and drafter plugins provide, what they build with, and the building of a loaded model."""

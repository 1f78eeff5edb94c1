"""The vision encoder (the tower, a ViT) and its image and video processor. None of it loads without --vision."""

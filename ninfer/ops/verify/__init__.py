"""The bookkeeping of speculative decoding on the device: verifying drafts and advancing slots."""

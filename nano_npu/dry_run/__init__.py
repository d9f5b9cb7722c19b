"""`--dry-run`: the real engine on tensors without values, to plan a device's memory."""

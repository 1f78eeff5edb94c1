"""How weights are stored, quantised, and loaded into a device's memory."""

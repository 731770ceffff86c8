"""`check_quantizer`: given the scales that a quantiser chose, its values are known exactly."""

"""Steps that several checks share."""

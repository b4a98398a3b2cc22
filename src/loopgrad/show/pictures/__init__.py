"""Pictures of a circuit."""

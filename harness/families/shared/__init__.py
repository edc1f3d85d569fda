"""What several families have in common: prompt forms, image steps, loading, and tiny checkpoints' parts."""

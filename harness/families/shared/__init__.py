"""What several families have in common: prompt forms, image steps and loading."""

"""What several protocols share. The protocols never import each other."""

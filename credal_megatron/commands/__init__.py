"""Each command's arguments. A command loads heavy libraries only once they are sound."""

"""One file a view of a diagnosed run."""

"""A benchmark of how well findings about time agree with what their fixes really give back."""

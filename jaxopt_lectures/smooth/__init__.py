"""Methods for smooth objectives, one a file."""

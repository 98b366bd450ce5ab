"""The rules by which a solve is differentiated."""

"""Writing an object's content anew."""

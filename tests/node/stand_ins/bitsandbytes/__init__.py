"""A stand-in for bitsandbytes, whose import succeeds even where its calls fail."""

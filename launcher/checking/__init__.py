"""What a request is, and everything that is checked of it before anything is written."""

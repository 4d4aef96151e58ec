"""`retorta chat`: a model that answers in the terminal, or line by line."""

"""lowprec for PyTorch."""

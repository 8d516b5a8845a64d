"""What runs in the vendor's Python: 3.9 or later, with NumPy and MindSpore and nothing of ours."""

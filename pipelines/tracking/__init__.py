"""A run appends to a journal in its own folder, and a second process delivers that to MLflow.

The only package that knows MLflow, which it imports late. Knows nothing of training or devices.
"""

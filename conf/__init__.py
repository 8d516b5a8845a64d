"""The YAML options, their schema, and the edge where Hydra's config becomes typed values.

Imports nothing else of Ropeway but its errors, and neither JAX nor MLflow.
"""

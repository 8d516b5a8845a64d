"""This project's models. The name does not collide with Ropeway's own."""

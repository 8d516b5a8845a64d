"""The stages: what one job of a pipeline does, such as training or exporting, and its reports.

This is where training meets tracking. Stages may import both, and everything beneath them.
"""

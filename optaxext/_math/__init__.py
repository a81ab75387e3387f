"""Maths on arrays. Nothing here knows about parameter trees."""

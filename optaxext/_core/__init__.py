"""Array maths on one leaf. Nothing here knows about trees."""

"""One training loop. Recipes are its data."""

"""Pure functions from a Problem to a Plan."""

"""Plans for the Hopper back end."""

"""What a run will do: the user's request, and the recipe that fills in the rest."""

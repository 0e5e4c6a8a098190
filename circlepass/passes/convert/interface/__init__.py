"""Changes to what a model takes and gives, which only an explicit option asks for."""

"""Stand-ins for the commands of Samsung ONE, with their flags and exit statuses."""

"""LiteRT on the CPU, in today's release and in older ones."""

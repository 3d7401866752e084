"""What fills a slot with a unit, from whichever tier has it."""

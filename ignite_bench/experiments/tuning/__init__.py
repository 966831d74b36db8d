"""`tune`: a search by short races, whose winner is then measured again in fresh processes."""

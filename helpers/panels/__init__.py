"""Widget panels. `panel` and `controls` are the machinery; each other file holds one lesson's panels."""

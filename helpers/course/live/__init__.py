"""The live edition: `plans` says which settings of each panel are run, `recording` runs them, and `widget`
writes controls that show the results with no kernel."""

"""Text, HTML, charts and graphs, made from results that know nothing of them."""

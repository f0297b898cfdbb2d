"""One folder for each model family; `registry` lists them."""

"""An operator as people read it: in `mirgen show`, and in a notebook."""

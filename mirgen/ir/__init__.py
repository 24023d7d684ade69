"""What every other part agrees on: types, formats, layouts, dims, declarations and the graph."""

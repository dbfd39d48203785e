"""The conflict graph: it joins differently labelled points whose balls meet."""

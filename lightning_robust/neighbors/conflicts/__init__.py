"""The conflict graph: it joins differently labelled points whose regions meet."""

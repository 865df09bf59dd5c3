# Cuts after the modules that these names or patterns match.
after: null

"""One writer a format: a result goes in, text comes out.

Import the writer you need from its own module, so that only the HTML writer loads jinja2 and pygments.
"""

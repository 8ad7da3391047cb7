# The whole repo is read, since a kernel is judged with its helpers and its task. Unchanged files come from the cache.
- id: kaudit
  name: kaudit
  description: Read kernels and benchmark scripts for hacks and bias. Executes nothing.
  entry: kaudit check --static-only --no-report
  language: python
  types_or: [python, cuda, c++, c, jupyter]
  pass_filenames: false

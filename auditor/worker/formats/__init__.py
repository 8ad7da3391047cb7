"""Makes the calling conventions of task formats look like kaudit's own. An `Entry.wrapper` names one of these."""

"""Run someone's training script on one worker and on several, and name what changes.

`observing` runs inside the script's processes and fills in `observations`. `judging` turns those
into findings with pure functions, and `wording` turns findings into text.
"""

"""Run a user's training script on one worker and on several, and report what changes.

One run of the script is a pass. `hooks` runs inside the script's processes and records
`observations`. `rules` turns those into findings, and `messages` turns findings into text.
"""

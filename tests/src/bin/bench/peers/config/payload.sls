#!yaml
/run/host/from-salt:
  file.managed:
    - source: salt://payload
    - mode: "0644"
    - show_changes: false

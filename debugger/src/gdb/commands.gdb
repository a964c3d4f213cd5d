# Opening a large recording takes longer than gdb's two seconds.
set remotetimeout 3600
# A call that fails in its fork leaves the thread where it was.
set unwindonsignal on

# gdb does not expect a monitor command to move the program, as `monitor goto` does.
define hook-monitor
  set $relog_position = $position
end
define hookpost-monitor
  maintenance flush register-cache
  if $position != $relog_position
    monitor sync
    continue
  end
end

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

# gdb's own checkpoints fork a live process, and its bookmarks need its own recorder.
set $relog_confirm = $_gdb_setting("confirm")
set confirm off
define checkpoint
  monitor bookmark
end
document checkpoint
Remember this instant of the recording, for "restart".
end
define bookmark
  monitor bookmark
end
document bookmark
Remember this instant of the recording, for "goto-bookmark".
end
define restart
  if $argc == 0
    monitor restart
  else
    monitor restart $arg0
  end
end
document restart
Go to a checkpoint, or without one to where the session started.
Usage: restart [NUMBER]
end
define goto-bookmark
  monitor restart $arg0
end
document goto-bookmark
Go to a bookmark, or to either end of the recording.
Usage: goto-bookmark NUMBER|start|end
end
define info checkpoints
  monitor bookmarks
end
define info bookmarks
  monitor bookmarks
end
define delete checkpoint
  monitor forget $arg0
end
define delete bookmark
  monitor forget $arg0
end
if $relog_confirm
  set confirm on
end

define origin
  set $relog_value = ""
  set $relog_word = 0
  while $relog_word < $argc
    eval "set $relog_value = \"%s $arg%d\"", $relog_value, $relog_word++
  end
  if $argc == 0
    help origin
  else
    if $relog_value[1] == '$'
      eval "monitor origin %s", $relog_value
    else
      eval "set $relog_address = &(%s)", $relog_value
      eval "monitor origin 0x%lx", $relog_address
    end
  end
end
document origin
Go back to the instruction or the input that produced a value, through its copies.
Usage: origin EXPRESSION
EXPRESSION is something that has an address, or a register such as $rax.
end

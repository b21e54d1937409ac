"""Private. `dispatch.run` carries out a `Task` on the route that `plan` names."""

"""One run of a loop: it joins the engine to the sinks, the actions, the incidents and the findings."""

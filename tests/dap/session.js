// Drives `relog dap` as an editor does. The arguments are relog and a slice of guests/scripts/note.pl.
const assert = require("node:assert/strict");
const { DebugClient } = require("@vscode/debugadapter-testsupport");

const [relog, recording] = process.argv.slice(2);
const client = new DebugClient(relog, "dap", "relog");
client.defaultTimeout = 250000;

// Makes a request that moves the script, and returns the frame in which that stops.
async function stopsAt(request, reason, line) {
  const [stack] = await Promise.all([client.assertStoppedLocation(reason, { line }), request()]);
  return stack.body.stackFrames[0];
}

async function variables(variablesReference) {
  const { body } = await client.variablesRequest({ variablesReference });
  return Object.fromEntries(body.variables.map((variable) => [variable.name, variable]));
}

async function session() {
  await client.start();
  assert.ok((await client.initializeRequest()).body.supportsStepBack);
  await assert.rejects(client.launchRequest({ recording: "missing.rec" }), /missing\.rec/);
  await Promise.all([client.waitForEvent("initialized"), client.launchRequest({ recording })]);
  const source = { path: "/srv/note.pl" };
  await client.setBreakpointsRequest({ source, breakpoints: [{ line: 12 }] });
  await stopsAt(() => client.configurationDoneRequest(), "entry", 16);
  const thread = { threadId: (await client.threadsRequest()).body.threads[0].id };

  const save = await stopsAt(() => client.continueRequest(thread), "breakpoint", 12);
  assert.match((await client.sourceRequest(save.source)).body.content, /^# A CGI script[^]*saved\\n";\n$/);
  const { scopes } = (await client.scopesRequest({ frameId: save.id })).body;
  assert.equal((await variables(scopes[0].variablesReference)).$name.value, '"../../tmp/owned"');
  await stopsAt(() => client.stepBackRequest(thread), "step", 11);
  await client.setBreakpointsRequest({ source, breakpoints: [] });

  await client.setExceptionBreakpointsRequest({ filters: ["raised"] });
  const main = await stopsAt(() => client.reverseContinueRequest(thread), "exception", 18);
  const form = await client.evaluateRequest({ expression: "$form", frameId: main.id });
  assert.equal((await variables(form.body.variablesReference))['"text"'].value, '"hello"');
  await assert.rejects(client.evaluateRequest({ expression: "$none", frameId: main.id }), /no variable/);

  await client.setFunctionBreakpointsRequest({ breakpoints: [{ name: "main::parse" }] });
  await stopsAt(() => client.reverseContinueRequest(thread), "breakpoint", 6);
  await stopsAt(() => client.nextRequest(thread), "step", 7);
  await stopsAt(() => client.stepOutRequest(thread), "step", 17);
  await stopsAt(() => client.stepInRequest(thread), "step", 18);
  await client.stop();
  console.log("done");
}

session().catch((error) => {
  console.error(error);
  process.exit(1);
});

// node with_vercel.mjs generate|stream TASK
import { readFile } from "node:fs/promises";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [manner, prompt] = process.argv.slice(2);
const read = tool({ inputSchema: z.object({ path: z.string() }), execute: ({ path }) => readFile(path, "utf8") });
const request = { model: openai("local"), prompt, tools: { read }, stopWhen: stepCountIs(3) };
const result = manner === "stream" ? streamText(request) : await generateText(request);
console.log(await result.text);
